"""Asks cuDNN whether it has a kernel for each attention call on standard input, and prints its objections.

It runs in a process of its own, since it needs a stand-in for the driver, which XLA must not find.
"""

import json
import sys


def objection(cudnn, card, call):
    """cuDNN's reason to refuse a call on a card, or None. The graph is the one that XLA builds for the call."""
    kinds = {"bf16": cudnn.data_type.BFLOAT16, "f16": cudnn.data_type.HALF}
    half, wide = kinds[call["dtype"]], cudnn.data_type.FLOAT
    # The public `pygraph` would also offer kernels written in Python, which XLA cannot use.
    graph = cudnn._pybind_module.backend_graph(
        io_data_type=half,
        intermediate_data_type=wide,
        compute_data_type=wide,
        sm_version=10 * card["capability"][0] + card["capability"][1],
        device_property=cudnn.create_device_properties(json.dumps(properties(card))),
    )

    def layout(shape, order=(0, 1, 2, 3)):
        strides = [shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1]
        return {"dim": [shape[i] for i in order], "stride": [strides[i] for i in order]}

    def output(tensor, described, dtype=half):
        tensor.set_output(True).set_dim(described["dim"]).set_stride(described["stride"]).set_data_type(dtype)

    q, k, v = (layout(call[name], (0, call["head_axis"], 3 - call["head_axis"], 3)) for name in "qkv")
    out, stats = (
        layout([*call["q"][:3], call["v"][3]], (0, call["head_axis"], 3 - call["head_axis"], 3)),
        layout([*q["dim"][:3], 1]),
    )
    inputs = {name: graph.tensor(**described) for name, described in zip("qkv", (q, k, v))}
    inputs |= {"attn_scale": call["scale"], "use_causal_mask": "CAUSAL" in call["mask"]}
    if call["window"]:
        inputs["sliding_window_length"] = call["window"]
    if call["bias"]:
        inputs["bias"] = graph.tensor(**layout(call["bias"]))
    if "PADDING" in call["mask"]:
        lengths = layout([q["dim"][0], 1, 1, 1]) | {"data_type": cudnn.data_type.INT32}
        inputs |= {
            "use_padding_mask": True,
            "seq_len_q": graph.tensor(**lengths),
            "seq_len_kv": graph.tensor(**lengths),
        }
    if call["bias_gradient"]:
        inputs["dBias"] = graph.tensor(**layout(call["bias"])).set_output(True)

    if call["backward"]:
        saved = {"o": graph.tensor(**out), "dO": graph.tensor(**out), "stats": graph.tensor(**stats, data_type=wide)}
        for gradient, described in zip(graph.sdpa_backward(**inputs, **saved), (q, k, v)):
            output(gradient, described)
    else:
        result, sums = graph.sdpa(**inputs, generate_stats=call["trains"])
        output(result, out)
        if call["trains"]:
            output(sums, stats, wide)
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A])
        graph.check_support()
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        return str(error)
    return None


def properties(card):
    """The description that cuDNN would otherwise get from the driver."""
    major, minor = card["capability"]
    return {
        "deviceName": card["name"],
        "deviceVer": 100 * major + 10 * minor,
        "driverVer": 13000,
        "multiProcessorCount": card["cores"],
        "maxThreadsPerSM": card["threads_per_core"],
        "maxSharedMemoryPerBlockOptin": card["shared_kib"] * 1024,
        "l2CacheSize": card["l2_mib"] * 2**20,
        "totalGlobalMem": round(card["memory_gib"] * 2**30),
        "smClockRateKHz": round(card["ghz"] * 1e6),
        "memClockRateKHz": round(card["gb_per_s"] * 1e6 * 4 / 4096),
        "memoryBusWidth": 4096,
        "warpSize": 32,
        "maxSharedMemoryPerBlock": 49152,
        "reservedSharedMemoryPerBlock": 1024,
        "maxRegistersPerSM": 65536,
        "regsPerBlock": 65536,
        "maxCtasPerSM": 32,
        "maxThreadsPerBlock": 1024,
        "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "supportCoopLaunch": 1,
    } | dict.fromkeys(("oversizedSharedMemoryPerBlock", "pciDeviceId", "isTccDriver", "cudaDeviceId"), 0)


if __name__ == "__main__":
    import cudnn

    question = json.load(sys.stdin)
    print(json.dumps([objection(cudnn, question["card"], call) for call in question["calls"]]))

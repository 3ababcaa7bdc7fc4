Fusion = Miss = object
def fuse(graph, facts, decisions, enabled):
    return graph, [], []

"""Models that other people wrote, beside their libraries' own bf16."""

"""A bar chart of context window usage, as plain text that fits in 60 columns."""

_TOTAL_BAR_WIDTH = 54
_CATEGORY_BAR_WIDTH = 24


def format_usage_chart(tokens_by_category: dict[str, int], used_tokens: int, context_window: int) -> str:
    """Return the chart. The counts in `tokens_by_category` are estimates, so they are scaled to `used_tokens`."""
    estimated_total = sum(tokens_by_category.values()) or 1
    filled_width = min(max(round(used_tokens / context_window * _TOTAL_BAR_WIDTH), 1), _TOTAL_BAR_WIDTH)
    rows = ["█" * filled_width + "░" * (_TOTAL_BAR_WIDTH - filled_width)]
    for category, tokens in tokens_by_category.items():
        if fraction := tokens / estimated_total:
            bar = "■" * max(round(fraction * _CATEGORY_BAR_WIDTH), 1)
            rows.append(f"{category:<16}{round(fraction * used_tokens):>9,} {fraction:>4.0%} {bar}")
    return "\n".join([*rows, f"{'Free':<16}{max(context_window - used_tokens, 0):>9,}"])

"""The context windows, capabilities and prices of known models."""

from datetime import datetime

from pydantic import Field, NonNegativeFloat

from dsh_cli.config.options import Options
from dsh_cli.core.model import ModelInfo

_FLASH_MODEL = ModelInfo(window=1_048_576, images=True, tokenizer="deepseek-ai/DeepSeek-V4.1-Flash")
_PRO_MODEL = ModelInfo(window=1_048_576, tokenizer="deepseek-ai/DeepSeek-V4-Pro")
KNOWN_MODELS = {
    "deepseek-flash": _FLASH_MODEL,
    "deepseek-v4-flash": _FLASH_MODEL,
    "deepseek-v4-flash-vision-exp": _FLASH_MODEL,
    "deepseek-v4-pro": _PRO_MODEL,
}


class ModelPrice(Options):
    """Prices in US dollars per million tokens."""

    miss: NonNegativeFloat = Field(description="The price of uncached input tokens.")
    output: NonNegativeFloat = Field(description="The price of output tokens.")
    hit: NonNegativeFloat | None = Field(None, description="The price of cached input tokens. Defaults to `miss`.")

    def compute_cost_usd(self, input_tokens: int, cached_tokens: int, output_tokens: int) -> float:
        """Return the cost of a request. `input_tokens` includes `cached_tokens`."""
        hit_price = self.miss if self.hit is None else self.hit
        uncached_tokens = input_tokens - cached_tokens
        return (cached_tokens * hit_price + uncached_tokens * self.miss + output_tokens * self.output) / 1e6


_PEAK_PRICES = {_FLASH_MODEL: (0.006, 0.30, 1.20), _PRO_MODEL: (0.044, 1.32, 3.96)}  # (hit, miss, output)
_PEAK_HOURS_UTC = (1, 2, 3, 6, 7, 8, 9)  # Monday to Friday only.
_OFF_PEAK_MULTIPLIER = 0.5


def get_model_price(model: str, overrides: dict[str, ModelPrice], utc_time: datetime) -> ModelPrice | None:
    """Return the price of `model` at `utc_time`, or None if unknown. An override also applies to model aliases."""
    if model in overrides or model not in KNOWN_MODELS:
        return overrides.get(model)
    model_info = KNOWN_MODELS[model]
    for name, price in overrides.items():
        if KNOWN_MODELS.get(name) is model_info:
            return price
    is_peak = utc_time.weekday() < 5 and utc_time.hour in _PEAK_HOURS_UTC
    multiplier = 1.0 if is_peak else _OFF_PEAK_MULTIPLIER
    hit, miss, output = (usd * multiplier for usd in _PEAK_PRICES[model_info])
    return ModelPrice(hit=hit, miss=miss, output=output)

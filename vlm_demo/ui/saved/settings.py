"""A settings panel that can be put back as it was for an earlier answer."""

from vlm_demo.core.options import ChatOptions
from vlm_demo.ui.settings_panel import SettingsPanel


class RememberedSettings(SettingsPanel):
    def showing(self, options: ChatOptions) -> dict:
        sampling = options.sampling
        return {
            self._detail: options.detail or self._detail.value,
            self._pictures_only: options.pictures_only,
            self._system: options.system,
            self._temperature: sampling.temperature,
            self._top_p: sampling.top_p,
            self._length: sampling.max_tokens,
            self._seed: "" if sampling.seed is None else str(sampling.seed),
        }

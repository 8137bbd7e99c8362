"""For swift's `--external_plugins`, where the .pth file does not run: after `pip install --target`."""

from megatron_memfix import switch

switch.plan_or_enable()

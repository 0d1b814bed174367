"""`export_adapter`, under the name that `training/saving.py` imports."""

from megatron_ext.checkpoint.export import export_adapter as export_adapter

"""Text that the errors of several importers share."""

MODULE_ROUTE = (
    "Any PyTorch network loads as a module: construct it, call its load_state_dict, and pass it "
    "to load_model(module, image_shape=(H, W, C))."
)

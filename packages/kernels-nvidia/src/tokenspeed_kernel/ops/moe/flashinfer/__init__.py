"""Expert layers through FlashInfer. `weights`, `scales` and `routes` put a layer into the forms that it reads."""

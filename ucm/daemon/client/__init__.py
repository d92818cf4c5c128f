"""The daemon as a store's lower tier."""

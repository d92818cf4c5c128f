"""Private. Which block is in which tier, and what goes next. Nothing here touches a block's bytes."""

"""Private. Tables, plots and pages, for the terminal and the browser."""

"""What lies between Textual and the terminal. Screens and widgets know nothing of it."""

"""What each reading and each code is called and what it means. Every output takes its labels and help from here."""

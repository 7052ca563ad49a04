"""Jobs over time: one tracker and one record, for the screen, `run`, `report`, `why` and notices."""

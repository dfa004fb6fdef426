"""The options of each operator and their checks, apart from any array. Every front end uses them."""

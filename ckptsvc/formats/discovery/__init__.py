"""From the path that a user gives to one step and one model, in any format."""

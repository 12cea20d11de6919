"""What every request passes through on its way to a route. `app.create_app` sets the order."""

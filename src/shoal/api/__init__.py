"""HTTP: the server, its routes to the service and to jobs, and the dashboard's."""

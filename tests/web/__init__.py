"""The dashboard's tests. They are a package so that they share one browser, which closes after the last of them."""

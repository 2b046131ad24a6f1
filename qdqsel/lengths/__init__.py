"""Inputs whose length varies, on models of fixed sizes: the options, padding, manifests and runner."""

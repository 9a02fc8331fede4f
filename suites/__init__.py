"""Validation suites to run against a backend: pytest --pyargs numerics.suites --numerics-backends B"""

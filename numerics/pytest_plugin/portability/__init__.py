"""Would a test give the same outcome on the other upstream backend, and would it notice a narrow sum?"""

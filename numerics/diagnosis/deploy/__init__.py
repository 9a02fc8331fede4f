"""What a user needs beside a fix: its cost, a source diff and a repro."""

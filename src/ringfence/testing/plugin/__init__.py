"""What the pytest plugin's options switch on. Only these files import pytest."""

"""MOVED"""

from shoal.text.picture import Picture as Picture

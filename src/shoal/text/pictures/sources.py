"""MOVED"""

from shoal.text.picture_source import MAX_BYTES as MAX_BYTES
from shoal.text.picture_source import PictureSource as PictureSource
from shoal.text.picture_source import data_url as data_url

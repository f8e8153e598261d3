"""MOVED"""

from shoal.text.tokenizers.tokenizer import read_folder_vocabulary as read_folder_vocabulary

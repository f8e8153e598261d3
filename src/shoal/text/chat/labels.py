"""MOVED"""

from shoal.text.chat.questions import Label as Label
from shoal.text.chat.questions import prompt_up_to_label as prompt_up_to_label
from shoal.text.chat.questions import tokenise_labels as tokenise_labels

"""Hand the metadata in settings.ini to setuptools."""
from configparser import ConfigParser

from setuptools import setup

parser = ConfigParser()
parser.read('settings.ini', encoding='utf-8')
settings = parser['DEFAULT']

setup(
    author=settings['author'],
    license=settings['license'],
    keywords=settings['keywords'].split(),
    python_requires=settings['python_requires'],
    install_requires=settings['requirements'].split(),
    extras_require={extra: settings[f'{extra}_requirements'].split() for extra in ('dev', 'onnx')},
    entry_points={'console_scripts': settings['console_scripts'].split(), 'nbdev': ['dfp_nb=dfp_nb._modidx:d']},
)

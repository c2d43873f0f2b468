"""A policy's fields as plain data, with their checks."""

from policies.spec.base import Spec
from policies.spec.fields import RECIPES, Formats, Fp8, Override

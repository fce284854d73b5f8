# @package _global_
# The schema's defaults: model=tiny on torch's source, in about two minutes on two cores.

# @package _global_
# The schema's defaults: model=tiny on torch's source, in two or three minutes on two cores.

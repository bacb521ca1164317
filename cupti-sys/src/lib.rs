//! CUPTI's functions, resolved at run time, and its record layouts.

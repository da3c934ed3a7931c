//! SQL whose result or cost would be wrong.

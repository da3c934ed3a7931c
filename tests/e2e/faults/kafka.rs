//! Topics and brokers that would give wrong rows.

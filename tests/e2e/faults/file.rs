//! Files that readers would get wrong.

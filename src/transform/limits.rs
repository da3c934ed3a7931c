//! The bounds that keep compiling and evaluating quick. `docs/sql.md` states those that refuse.

/// Words, literals and symbols in one piece of SQL.
pub const TOKENS: usize = 100_000;
/// Brackets within brackets; selects that read selects; transforms that read transforms.
pub const NESTING: usize = 64;
/// Operations within operations, counted through every select and transform that a value passes.
pub const DEPTH: usize = 200;
/// The selects that one stream unites, counted through everything it reads.
pub const ARMS: usize = 256;
/// The UNNESTs that a row passes. Each takes a bit of `facts::Inputs`.
pub const UNNESTS: usize = 8;
/// The items that they go through for one version of an entity, whose rows are all held at once.
pub const ITEMS: usize = 100_000;
/// The joins, aggregates and rankings of one stream, counted through everything it reads.
pub const OPERATORS: usize = 256;
/// The rows that LIMIT or ROW_NUMBER keeps of one partition, which are all held at once.
pub const TOP_ROWS: u32 = 100_000;
/// The values that one row is ordered by. They are part of a key in the state, which has 65,535.
pub const ORDER_BYTES: usize = 60_000;
/// Postgres's limit for a table.
pub const COLUMNS: usize = 1600;
/// The size of a text, a byte string or an array that SQL builds.
pub const VALUE_BYTES: usize = 16 << 20;
/// All that SQL holds at once for one row, its output included, beyond the size of its input.
pub const ROW_BYTES: usize = 64 << 20;
/// A larger constant is worked out for each row, unless it is written out in the SQL.
pub const FOLDED_BYTES: usize = 4096;
/// How many problems one check reports.
pub const PROBLEMS: usize = 20;
/// Postgres's limits for a `numeric`.
pub const WHOLE_DIGITS: i64 = 131_072;
pub const FRACTION_DIGITS: i64 = 16_383;

/// Runs `work` on a stack that holds the deepest tree within these limits. The parser's tree is as
/// deep as its longest chain of operators, and dropping it recurses.
pub fn with_large_stack<T>(work: impl FnOnce() -> T) -> T {
    stacker::grow(64 << 20, work)
}

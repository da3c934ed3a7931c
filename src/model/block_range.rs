use super::Block;

/// The blocks for which a version is the entity's latest. Rows carry it as text, like `[47,52)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BlockRange {
    pub lower: Block,
    /// `None` while the version is live.
    pub upper: Option<Block>,
}

impl BlockRange {
    pub fn parse(text: &str) -> Option<Self> {
        let (lower, upper) = text.strip_prefix('[')?.strip_suffix(')')?.split_once(',')?;
        Some(Self {
            lower: lower.parse().ok()?,
            upper: match upper {
                "" => None,
                upper => Some(upper.parse().ok()?),
            },
        })
    }

    /// Whether the version had ended by `block`, so that pruning to that block removes it.
    pub fn closed_by(self, block: Block) -> bool {
        self.upper.is_some_and(|upper| upper <= block)
    }
}

//! How a receive says which messages it takes.

/// Stands for any source, or any tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Any;

/// The sender of a message to receive: a rank, or [`Any`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Source(pub(crate) Option<usize>);

impl From<usize> for Source {
    fn from(rank: usize) -> Self {
        Self(Some(rank))
    }
}

impl From<Any> for Source {
    fn from(_: Any) -> Self {
        Self(None)
    }
}

/// The tag of a message to receive: a number, or [`Any`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag(pub(crate) Option<u64>);

impl From<u64> for Tag {
    fn from(tag: u64) -> Self {
        Self(Some(tag))
    }
}

impl From<Any> for Tag {
    fn from(_: Any) -> Self {
        Self(None)
    }
}

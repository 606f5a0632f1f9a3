//! What a transfer is to move.

use std::ops::Range;

use super::pool::check_name;
use super::wire::{MAX_PAGES, Open};
use super::{Direction, Pool};

/// Pages of a pool here, each paired with a page of a peer's pool.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pages<'a> {
    pub(super) pool: &'a Pool,
    local: &'a [u32],
    remote_pool: &'a str,
    remote: &'a [u32],
    layers: Option<(Range<usize>, usize)>,
    tag: Option<u64>,
    pub(super) is_layer_by_layer: bool,
}

impl<'a> Pages<'a> {
    /// Pairs `local[i]` of `pool` with `remote[i]` of the peer's pool of that name, in every layer.
    pub fn new(pool: &'a Pool, local: &'a [u32], remote_pool: &'a str, remote: &'a [u32]) -> Self {
        Self { pool, local, remote_pool, remote, layers: None, tag: None, is_layer_by_layer: false }
    }

    /// Moves only these layers of the pool here, which are the peer's from `first_remote` on.
    /// Without it, both pools must have the same number of layers.
    pub fn layers(self, local: Range<usize>, first_remote: usize) -> Self {
        Self { layers: Some((local, first_remote)), ..self }
    }

    /// Gives the peer one [`Notification`](super::Notification) with this tag, when the transfer
    /// has ended there, well or badly.
    pub fn notify(self, tag: u64) -> Self {
        Self { tag: Some(tag), ..self }
    }

    /// Holds each layer back until it is [released](super::Transfer::release_layers).
    pub fn layer_by_layer(self) -> Self {
        Self { is_layer_by_layer: true, ..self }
    }

    /// Checks what can be checked here. Gives the first layer here, and what to tell the peer.
    pub(super) fn open(&self, direction: Direction) -> Result<(usize, Open), String> {
        let Self { pool, local, remote_pool, remote, tag, .. } = *self;
        let layout = pool.layout().clone();
        let (layers, first_layer) = match self.layers.clone() {
            Some((layers, first_remote)) => (layers, Some(first_remote)),
            None => (0..layout.layers, None),
        };
        let (here, there) = (local.len(), remote.len());
        if here != there {
            return Err(format!("{here} pages here are paired with {there} there; list as many"));
        } else if here > MAX_PAGES {
            return Err(format!("a transfer has {here} pages; split it into {MAX_PAGES} or fewer"));
        }
        check_name(remote_pool)?;
        layout.check_layers(layers.start, layers.len(), pool.name())?;
        layout.check_pages(local, pool.name())?;
        let mut written = Vec::from(if direction == Direction::Push { remote } else { local });
        written.sort_unstable();
        if let Some(pair) = written.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(format!("page {} is listed twice as a destination; list it once", pair[0]));
        }
        let (pool, pages) = (remote_pool.to_owned(), [local.into(), remote.into()]);
        let open = Open { direction, tag, pool, first_layer, layers: layers.len(), layout, pages };
        Ok((layers.start, open))
    }
}

//! The conversions that a communicator has made.
//!
//! Every rank's cache sees the same calls and so holds the same ones. That is how ranks know,
//! without a word, which conversions they have yet to compare.

use std::collections::HashMap;
use std::sync::Arc;

use super::plan::Plan;
use super::{Conversion, Layout, Stamp};
use crate::DataType;

const CAPACITY: usize = 256;

/// A conversion, and this rank's part in it.
pub(crate) struct Known {
    shape: Vec<usize>,
    data_type: DataType,
    layouts: [Layout; 2],
    pub(crate) plan: Plan,
}

impl Known {
    pub(crate) fn new(conversion: &Conversion<'_>, plan: Plan) -> Self {
        let Conversion { shape, data_type, layouts } = *conversion;
        Self { shape: shape.to_vec(), data_type, layouts: layouts.map(Layout::clone), plan }
    }

    pub(crate) fn conversion(&self) -> Conversion<'_> {
        let layouts = self.layouts.each_ref();
        Conversion { shape: &self.shape, data_type: self.data_type, layouts }
    }
}

/// Each entry has the number of the last collective that used it.
#[derive(Default)]
pub(crate) struct Cache(HashMap<Stamp, (u64, Arc<Known>)>);

impl Cache {
    pub(crate) fn get(&self, stamp: Stamp) -> Option<&Arc<Known>> {
        self.0.get(&stamp).map(|(_, known)| known)
    }

    pub(crate) fn note_use(&mut self, stamp: Stamp, number: u64, known: Arc<Known>) {
        self.0.insert(stamp, (number, known));
        if self.0.len() > CAPACITY {
            let oldest = self.0.values().map(|&(number, _)| number).min();
            self.0.retain(|_, &mut (number, _)| Some(number) != oldest);
        }
    }
}

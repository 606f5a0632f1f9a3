//! A collective's own memory.

use bytemuck::{Pod, Zeroable};
use weftlink_engine::{Error, Result};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// Bytes that are aligned for any element.
#[derive(Default)]
pub(crate) struct Scratch(Vec<Line>);

impl Scratch {
    /// At least `len` bytes. They keep their place and contents, unless it has to grow.
    #[inline(always)]
    pub(crate) fn at_least(&mut self, len: usize) -> Result<&mut [u8]> {
        if size_of_val(&self.0[..]) < len {
            self.grow(len)?;
        }
        Ok(self.bytes())
    }

    #[inline(always)]
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }

    #[cold]
    fn grow(&mut self, len: usize) -> Result<()> {
        let lines = len.div_ceil(size_of::<Line>());
        self.0 = Vec::new();
        let no_memory = |_| Error::out_of_memory(format_args!("get {len} bytes for a collective"));
        self.0.try_reserve_exact(lines).map_err(no_memory)?;
        self.0.resize(lines, Line::zeroed());
        Ok(())
    }
}

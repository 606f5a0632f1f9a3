//! Memory that the ranks of a host can map.

use pyo3::prelude::*;
use weftlink::{Error, SharedBuffer};

use crate::errors::Raises;

#[pyclass(frozen, module = "weftlink._native")]
pub(crate) struct Memory {
    #[pyo3(get)]
    address: usize,
    _buffer: SharedBuffer<u8>,
}

#[pymethods]
impl Memory {
    #[new]
    fn new(bytes: usize) -> Raises<Self> {
        let mut buffer = SharedBuffer::<u8>::zeroed(bytes.max(1)).map_err(Error::from)?;
        Ok(Self { address: buffer.as_mut_ptr().expose_provenance(), _buffer: buffer })
    }
}

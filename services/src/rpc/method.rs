//! Methods, and how their values are written.

use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The name of a method that takes an `A` and gives an `R`. Client and server share it as a constant.
///
/// Values travel in `postcard`'s format, which names neither fields nor types. So a method whose
/// types change needs a new name.
pub struct Method<A, R> {
    pub(super) name: &'static str,
    pub(super) id: u64,
    types: PhantomData<fn(A) -> R>,
}

impl<A, R> Method<A, R> {
    /// The method of this name.
    pub const fn new(name: &'static str) -> Self {
        Self { name, id: id_of(name), types: PhantomData }
    }

    /// Its name.
    pub const fn name(&self) -> &'static str {
        self.name
    }
}

impl<A, R> Clone for Method<A, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, R> Copy for Method<A, R> {}

impl<A, R> std::fmt::Debug for Method<A, R> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Method").field(&self.name).finish()
    }
}

/// What stands for a name on the wire: its FNV-1a hash.
#[inline]
pub(crate) const fn id_of(name: &str) -> u64 {
    let (mut hash, mut rest) = (0xcbf2_9ce4_8422_2325_u64, name.as_bytes());
    while let [byte, others @ ..] = rest {
        (hash, rest) = ((hash ^ *byte as u64).wrapping_mul(0x100_0000_01b3), others);
    }
    hash
}

/// Writes a value in place of what `bytes` held.
#[inline]
pub(super) fn encode(value: &impl Serialize, bytes: &mut Vec<u8>) -> Result<(), String> {
    bytes.clear();
    let written = postcard::to_extend(value, std::mem::take(bytes));
    *bytes = written.map_err(|cause| format!("cannot be encoded: {cause}"))?;
    Ok(())
}

#[inline]
pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let cause = match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => return Ok(value),
        Ok((_, rest)) => format!("{} bytes are left over", rest.len()),
        Err(cause) => cause.to_string(),
    };
    let name = std::any::type_name::<T>();
    Err(format!("does not decode as {name}: {cause}; give the method the same types at both ends"))
}

#[test]
fn ids_are_those_of_the_published_hash() {
    assert_eq!([id_of("a"), id_of("foobar")], [0xaf63_dc4c_8601_ec8c, 0x8594_4171_f739_67e8]);
}

use crate::wire::{self, EndpointId};
use crate::{Error, Result};

/// All that is needed to connect to an endpoint.
///
/// As bytes it is the format's version, the endpoint's random id, and for each backend its name
/// and its own address, each after a byte that gives the length.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    id: EndpointId,
    lanes: Box<[u8]>,
}

impl Address {
    pub(crate) fn new<'a>(
        id: EndpointId,
        lanes: impl Iterator<Item = (&'a str, &'a [u8])>,
    ) -> Result<Self> {
        let mut bytes = Vec::new();
        for (name, address) in lanes {
            for field in [name.as_bytes(), address] {
                let too_long =
                    |_| Error::Malformed(format!("backend {name}'s address is too long"));
                bytes.push(field.len().try_into().map_err(too_long)?);
                bytes.extend_from_slice(field);
            }
        }
        Ok(Self { id, lanes: bytes.into() })
    }

    /// Its bytes, to send or store.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&[wire::VERSION][..], &self.id, &self.lanes].concat()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    ///
    /// # Errors
    /// If the bytes are no address, or one of another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let malformed = || Error::Malformed("an endpoint's address is cut short".to_owned());
        let (&version, rest) = bytes.split_first().ok_or_else(malformed)?;
        if version != wire::VERSION {
            return Err(Error::Malformed(format!(
                "a peer speaks wire version {version}, and this process version {}; \
                 run the same release of Weftlink everywhere",
                wire::VERSION
            )));
        }
        let (id, lanes) = wire::split(rest).ok_or_else(malformed)?;
        let address = Self { id, lanes: lanes.into() };
        let used: usize = address.lanes().map(|(name, lane)| 2 + name.len() + lane.len()).sum();
        if used == lanes.len() { Ok(address) } else { Err(malformed()) }
    }

    pub(crate) fn id(&self) -> EndpointId {
        self.id
    }

    /// The name and the address of each backend.
    pub(crate) fn lanes(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = &self.lanes[..];
        let mut field = move || {
            let (&len, after) = rest.split_first()?;
            let field;
            (field, rest) = after.split_at_checked(len.into())?;
            Some(field)
        };
        std::iter::from_fn(move || Some((field()?, field()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_survives_as_bytes_and_damage_is_refused() {
        let address =
            Address::new([9; 16], [("shm", &[1, 2][..]), ("tcp", &[3][..])].into_iter()).unwrap();
        let bytes = address.to_bytes();
        assert_eq!(bytes, [&[1][..], &[9; 16], b"\x03shm\x02\x01\x02\x03tcp\x01\x03"].concat());
        assert_eq!(Address::from_bytes(&bytes).unwrap(), address);
        let whole_lanes = [17, 24];
        for len in (0..bytes.len()).filter(|len| !whole_lanes.contains(len)) {
            assert!(Address::from_bytes(&bytes[..len]).is_err(), "{len} bytes");
        }
        let error = Address::from_bytes(&[&[7], &bytes[1..]].concat()).unwrap_err();
        assert!(error.to_string().contains("wire version 7"), "{error}");
    }
}

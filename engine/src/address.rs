use crate::wire::{self, EndpointId};
use crate::{Error, Result};

/// All that is needed to connect to an endpoint.
///
/// As bytes it is the format's version, the endpoint's random id, and for each transport the names
/// of its backend and its device and its own address, each after a byte that gives the length.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    id: EndpointId,
    lanes: Box<[u8]>,
}

/// One of an endpoint's transports.
#[derive(Clone, Copy)]
pub(crate) struct LaneAddress<'a> {
    pub(crate) backend: &'a [u8],
    pub(crate) device: &'a [u8],
    pub(crate) address: &'a [u8],
}

impl<'a> LaneAddress<'a> {
    fn fields(self) -> [&'a [u8]; 3] {
        [self.backend, self.device, self.address]
    }
}

impl Address {
    pub(crate) fn new<'a>(
        id: EndpointId,
        lanes: impl Iterator<Item = LaneAddress<'a>>,
    ) -> Result<Self> {
        let mut bytes = Vec::new();
        for lane in lanes {
            for field in lane.fields() {
                let too_long = |_| {
                    let name = String::from_utf8_lossy(lane.backend);
                    Error::Malformed(format!(
                        "backend {name} has a name or an address that is too long"
                    ))
                };
                bytes.push(field.len().try_into().map_err(too_long)?);
                bytes.extend_from_slice(field);
            }
        }
        Ok(Self { id, lanes: bytes.into() })
    }

    pub(crate) fn nowhere() -> Self {
        Self { id: EndpointId::default(), lanes: Box::default() }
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
        let used: usize =
            address.lanes().flat_map(LaneAddress::fields).map(|field| 1 + field.len()).sum();
        if used == lanes.len() { Ok(address) } else { Err(malformed()) }
    }

    pub(crate) fn id(&self) -> EndpointId {
        self.id
    }

    pub(crate) fn lanes(&self) -> impl Iterator<Item = LaneAddress<'_>> {
        let mut rest = &self.lanes[..];
        let mut field = move || {
            let (&len, after) = rest.split_first()?;
            let field;
            (field, rest) = after.split_at_checked(len.into())?;
            Some(field)
        };
        std::iter::from_fn(move || {
            Some(LaneAddress { backend: field()?, device: field()?, address: field()? })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_survives_as_bytes_and_damage_is_refused() {
        let lanes = [
            LaneAddress { backend: b"shm", device: b"m", address: &[1, 2] },
            LaneAddress { backend: b"tcp", device: b"lo", address: &[3] },
        ];
        let address = Address::new([9; 16], lanes.into_iter()).unwrap();
        let bytes = address.to_bytes();
        assert_eq!(
            bytes,
            [&[1][..], &[9; 16], b"\x03shm\x01m\x02\x01\x02\x03tcp\x02lo\x01\x03"].concat()
        );
        assert_eq!(Address::from_bytes(&bytes).unwrap(), address);
        let whole_lanes = [17, 26];
        for len in (0..bytes.len()).filter(|len| !whole_lanes.contains(len)) {
            assert!(Address::from_bytes(&bytes[..len]).is_err(), "{len} bytes");
        }
        let error = Address::from_bytes(&[&[7], &bytes[1..]].concat()).unwrap_err();
        assert!(error.to_string().contains("wire version 7"), "{error}");
    }
}

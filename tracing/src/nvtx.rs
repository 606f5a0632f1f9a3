//! The NVTX sink. Requests overlap, so its ranges are started and ended by id, not pushed and popped.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock, PoisonError};

use nvtx_sys::{
    ColorType, EventAttributes, MessageType, MessageValue, PayloadType, PayloadValue, ffi,
};

use crate::schema::{Description, Origin, Range, Shape, Value};

const MAX_TITLE_BYTES: usize = 63;

struct Domain(ffi::nvtxDomainHandle_t);

// SAFETY: NVTX's handles may be used from any thread.
unsafe impl Send for Domain {}
// SAFETY: as for `Send`.
unsafe impl Sync for Domain {}

static DOMAIN: OnceLock<Domain> = OnceLock::new();

type Key = (Origin, &'static str, [u64; 2]);

static OPEN: Mutex<BTreeMap<Key, ffi::nvtxRangeId_t>> = Mutex::new(BTreeMap::new());

pub(crate) fn start() {
    // SAFETY: the name ends in a zero.
    DOMAIN.get_or_init(|| Domain(unsafe { ffi::nvtxDomainCreateA(c"weftlink".as_ptr()) }));
}

/// Only a tool gives the domain a handle, and a tool attaches at NVTX's first call or never.
fn domain() -> Option<ffi::nvtxDomainHandle_t> {
    DOMAIN.get().map(|domain| domain.0).filter(|handle| !handle.is_null())
}

pub(crate) fn is_attached() -> bool {
    domain().is_some()
}

pub(crate) fn record(event: &Description, origin: &Origin, values: &[Value<'_>]) {
    let Some(domain) = domain() else { return };
    let value =
        |name: &str| Some(values[event.fields.iter().position(|field| field.name == name)?]);
    let number = |name: &str| match value(name)? {
        Value::Number(number) => Some(number),
        Value::Text(_) => None,
    };
    let key = |range: &Range| {
        let part = |at| range.key.get(at).copied().and_then(number).unwrap_or(0);
        (*origin, range.name, [part(0), part(1)])
    };
    let open = || OPEN.lock().unwrap_or_else(PoisonError::into_inner);

    let title = match value(Description::TITLE_FIELD) {
        Some(Value::Text(text)) => text,
        _ => event.title(),
    };
    let (mut message, len) = ([0; MAX_TITLE_BYTES + 1], title.floor_char_boundary(MAX_TITLE_BYTES));
    message[..len].copy_from_slice(&title.as_bytes()[..len]);
    let attributes = attributes(&message, event.payload.and_then(number));

    // SAFETY: the domain is never destroyed, the message ends in a zero, and a range ends once.
    unsafe {
        match event.shape {
            Shape::Mark => ffi::nvtxDomainMarkEx(domain, &attributes),
            Shape::Begins(range) => {
                let id = ffi::nvtxDomainRangeStartEx(domain, &attributes);
                open().insert(key(range), id);
            }
            Shape::Ends(range) => {
                let id = open().remove(&key(range));
                id.into_iter().for_each(|id| ffi::nvtxDomainRangeEnd(domain, id));
            }
        }
    }
}

fn attributes(message: &[u8], payload: Option<u64>) -> EventAttributes {
    let payload_type = match payload {
        Some(_) => PayloadType::NVTX_PAYLOAD_TYPE_UNSIGNED_INT64,
        None => PayloadType::NVTX_PAYLOAD_UNKNOWN,
    };
    EventAttributes {
        version: nvtx_sys::NVTX_VERSION as u16,
        size: nvtx_sys::NVTX_EVENT_ATTRIBUTES_SIZE as u16,
        category: 0,
        colorType: ColorType::NVTX_COLOR_UNKNOWN.into(),
        color: 0,
        payloadType: payload_type.into(),
        reserved0: 0,
        payload: PayloadValue { ullValue: payload.unwrap_or(0) },
        messageType: MessageType::NVTX_MESSAGE_TYPE_ASCII.into(),
        message: MessageValue { ascii: message.as_ptr().cast() },
    }
}

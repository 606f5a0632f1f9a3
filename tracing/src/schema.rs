//! What the catalogue says of an event, and the macro that reads it. The build script uses it too.

/// The LTTng provider, and the NVTX domain.
pub const PROVIDER: &str = "weftlink";

/// Every event's description in a trace holds this, and then [`FORMAT_VERSION`].
pub const FORMAT_PREFIX: &str = "urn:weftlink:trace:";

/// It rises when an event or a field is removed or changes its meaning.
pub const FORMAT_VERSION: u32 = 1;

/// `weftlink trace` sets this variable to a number, and records only the processes that have it.
pub const SESSION_VARIABLE: &str = "WEFTLINK_TRACE_SESSION";

/// How a field is stored and shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    /// 64 bits, signed.
    Rank,
    /// 32 bits.
    Small,
    /// 64 bits.
    Large,
    /// 64 bits, shown in hexadecimal.
    Id,
    /// A string.
    Text,
}

/// A field, which means the same in every event that has it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Field {
    /// Its name in a trace.
    pub name: &'static str,
    /// How it is stored.
    pub kind: Type,
    /// What it means.
    pub meaning: &'static str,
}

/// Something that lasts from one event to another.
#[derive(Debug)]
#[non_exhaustive]
pub struct Range {
    /// What kind of thing it is.
    pub name: &'static str,
    /// At most two fields, which tell it from the others of its kind and rank that are open.
    pub key: &'static [&'static str],
}

/// What an event is on a timeline.
#[derive(Clone, Copy, Debug)]
pub enum Shape {
    /// An instant.
    Mark,
    /// The start of a range.
    Begins(&'static Range),
    /// The end of a range.
    Ends(&'static Range),
}

/// One kind of event.
#[derive(Debug)]
#[non_exhaustive]
pub struct Description {
    /// Its name, after `weftlink:`.
    pub name: &'static str,
    /// When it happens.
    pub meaning: &'static str,
    /// What it is on a timeline.
    pub shape: Shape,
    /// The field that NVTX gets.
    pub payload: Option<&'static str>,
    /// Its fields, after `job` and `rank`.
    pub fields: &'static [&'static Field],
}

impl Description {
    /// The field that names it on a timeline, if the event has one.
    pub const TITLE_FIELD: &str = "operation";

    /// What it is otherwise called there.
    pub fn title(&self) -> &'static str {
        self.name.strip_suffix("_begin").unwrap_or(self.name)
    }
}

/// Whose event it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Origin {
    /// The field `job`.
    pub job: u64,
    /// The field `rank`.
    pub rank: i64,
}

/// A field's value, on its way to the sinks.
#[derive(Clone, Copy)]
#[cfg_attr(not(any(feature = "lttng", feature = "nvtx")), expect(dead_code))]
pub(crate) enum Value<'a> {
    Number(u64),
    Text(&'a str),
}

/// For each [`Type`], what Rust calls it and how it becomes a [`Value`].
macro_rules! typed {
    (Rank, $life:lifetime) => { i64 };
    (Small, $life:lifetime) => { u32 };
    (Text, $life:lifetime) => { &$life str };
    ($other:ident, $life:lifetime) => { u64 };
    (Text => $value:expr) => { Value::Text($value) };
    ($other:ident => $value:expr) => { Value::Number($value as u64) };
}

/// Makes the tables `FIELDS` and `EVENTS`, and a struct for each event.
macro_rules! catalogue {
    (
        fields { $($(#[doc = $field_doc:literal])+ $field:ident: $kind:ident,)+ }
        events { $(
            $(#[doc = $doc:literal])+
            $Event:ident = $name:ident($($member:ident),*): $shape:expr $(, payload $payload:ident)?;
        )+ }
    ) => {
        #[allow(non_camel_case_types, non_upper_case_globals, unused_lifetimes)]
        #[allow(clippy::unnecessary_cast)]
        mod field {
            use crate::schema::{Field, Type, Value, typed};
            $(
                pub(super) type $field<'a> = typed!($kind, 'a);
                pub(super) const $field: Field = Field {
                    name: stringify!($field),
                    kind: Type::$kind,
                    meaning: concat!($($field_doc),+).trim_ascii(),
                };
            )+

            /// `job` and `rank` go by way of the origin.
            #[allow(dead_code)]
            pub(super) mod value {
                $(pub(crate) fn $field(value: super::$field<'_>) -> super::Value<'_> {
                    use super::Value;
                    super::typed!($kind => value)
                })+
            }
        }

        enum Index {
            $($Event),+
        }

        /// Every field.
        pub const FIELDS: &[&crate::schema::Field] = &[$(&field::$field),+];

        /// Every event.
        pub static EVENTS: &[crate::schema::Description] = &[$(crate::schema::Description {
            name: stringify!($name),
            meaning: concat!($($doc),+).trim_ascii(),
            shape: $shape,
            payload: [$(stringify!($payload))?].first().copied(),
            fields: &[$(&field::$member),*],
        }),+];

        $(
            $(#[doc = $doc])+
            #[allow(missing_docs, reason = "`FIELDS` describes them")]
            #[derive(Clone, Copy, Debug)]
            #[must_use]
            pub struct $Event<'a> {
                pub origin: &'a crate::schema::Origin,
                $(pub $member: field::$member<'a>),*
            }

            impl $Event<'_> {
                /// Gives it to the sinks that want it. Build it only if `is_on`.
                pub fn record(&self) {
                    let values = [$(field::value::$member(self.$member)),*];
                    crate::record(Index::$Event as usize, self.origin, &values);
                }
            }
        )+
    };
}

pub(crate) use {catalogue, typed};

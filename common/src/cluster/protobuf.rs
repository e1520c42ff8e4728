//! Reads slim records from protobuf, with prost's wire primitives. A record lists its tags with [`tags!`](crate::tags).

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use serde::de::{DeserializeOwned, value::StrDeserializer};

use super::time;

/// Why a message does not decode. It never quotes a field, except for a version or the name of an enum's variant.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The bytes are not protobuf.
    #[error(transparent)]
    Wire(#[from] prost::DecodeError),
    /// A field has a value that its type cannot hold.
    #[error("{0}")]
    Value(String),
}

/// The value of one field.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    /// A number or a boolean.
    Varint(u64),
    /// A string or a message.
    Bytes(&'a [u8]),
    /// A wire type that the Kubernetes API does not use.
    Other,
}

impl<'a> Value<'a> {
    /// The content of a string or a message.
    pub fn bytes(self) -> Result<&'a [u8], Error> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Varint(_) | Self::Other => Err(Error::Value("a field is neither a string nor a message".into())),
        }
    }

    /// The fields of a message.
    pub fn fields(self) -> Result<Fields<'a>, Error> {
        self.bytes().map(Fields)
    }

    /// The content of a message's string or message field `tag`, which is empty if the field is absent.
    pub fn field(self, tag: u32) -> Result<Self, Error> {
        let (mut fields, mut found) = (self.fields()?, &[][..]);
        while let Some((number, value)) = fields.read()? {
            if number == tag {
                found = value.bytes()?;
            }
        }
        Ok(Self::Bytes(found))
    }

    /// Reads a string as the enum variant that serde knows by that name.
    pub fn variant<T: DeserializeOwned>(self) -> Result<T, Error> {
        T::deserialize(StrDeserializer::new(&String::from_utf8_lossy(self.bytes()?)))
            .map_err(|error: serde::de::value::Error| Error::Value(error.to_string()))
    }

    fn number(self) -> Result<i64, Error> {
        match self {
            Self::Varint(number) => Ok(number.cast_signed()),
            Self::Bytes(_) | Self::Other => Err(Error::Value("a field is not a number".into())),
        }
    }
}

/// The part of a message that is still to be read.
pub struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    /// The next field with its tag, or `None` at the message's end.
    pub fn read(&mut self) -> Result<Option<(u32, Value<'a>)>, Error> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let (tag, wire_type) = decode_key(&mut self.0)?;
        let value = match wire_type {
            WireType::Varint => Value::Varint(decode_varint(&mut self.0)?),
            WireType::LengthDelimited => {
                let length = prost::decode_length_delimiter(&mut self.0)?;
                let bytes = self.0.split_off(..length);
                Value::Bytes(bytes.ok_or_else(|| Error::Value("a field is longer than its message".into()))?)
            }
            _ => skip_field(wire_type, tag, &mut self.0, DecodeContext::default()).map(|()| Value::Other)?,
        };
        Ok(Some((tag, value)))
    }
}

/// A type that a protobuf field can be read into.
pub trait Decode: Sized {
    /// Reads one occurrence of the field.
    fn decode(value: Value) -> Result<Self, Error>;

    /// Takes in an occurrence of the field. It replaces an earlier one, except in lists and maps.
    fn merge(&mut self, value: Value) -> Result<(), Error> {
        *self = Self::decode(value)?;
        Ok(())
    }
}

/// Implements [`Decode`] for a struct from the tag of each field. Every field must be listed, and other tags on the wire
/// are skipped. `inlined(N)` lists the fields that protobuf nests in field N, and that JSON shows in the struct itself.
///
/// The API server writes Go's non-pointer fields even when they are empty, so use `Option` only for Go's pointers.
/// A time is the exception: an empty one reads as `None`.
#[macro_export]
macro_rules! tags {
    ($type:path { $($field:ident: $tag:literal),* $(,)? }
        $(, inlined($outer:literal) { $($inner:ident: $inner_tag:literal),* $(,)? })?) => {
        impl $crate::cluster::protobuf::Decode for $type {
            fn decode(value: $crate::cluster::protobuf::Value) -> Result<Self, $crate::cluster::protobuf::Error> {
                let (mut message, mut fields) = (Self::default(), value.fields()?);
                let Self { $($field,)* $($($inner,)*)? } = &mut message;
                while let Some((tag, value)) = fields.read()? {
                    match tag {
                        $($tag => $crate::cluster::protobuf::Decode::merge($field, value)?,)*
                        $($outer => {
                            let mut fields = value.fields()?;
                            while let Some((tag, value)) = fields.read()? {
                                match tag {
                                    $($inner_tag => $crate::cluster::protobuf::Decode::merge($inner, value)?,)*
                                    _ => {}
                                }
                            }
                        })?
                        _ => {}
                    }
                }
                Ok(message)
            }
        }
    };
}

/// Implements [`Decode`] for enums that the API sends as the name of a variant. An empty name means "unset".
#[macro_export]
macro_rules! string_enums {
    ($($type:ty),*) => {$(
        impl $crate::cluster::protobuf::Decode for $type {
            fn decode(value: $crate::cluster::protobuf::Value) -> Result<Self, $crate::cluster::protobuf::Error> {
                if value.bytes()?.is_empty() { Ok(Self::default()) } else { value.variant() }
            }
        }
    )*};
}

/// Go does not check that a string is UTF-8. Its JSON replaces the other bytes, and so does this.
impl Decode for String {
    fn decode(value: Value) -> Result<Self, Error> {
        let bytes = value.bytes()?;
        Ok(str::from_utf8(bytes).map_or_else(|_| Self::from_utf8_lossy(bytes).into_owned(), Self::from))
    }
}

impl Decode for bool {
    fn decode(value: Value) -> Result<Self, Error> {
        Ok(value.number()? != 0)
    }
}

impl Decode for i64 {
    fn decode(value: Value) -> Result<Self, Error> {
        value.number()
    }
}

impl Decode for i32 {
    fn decode(value: Value) -> Result<Self, Error> {
        value.number()?.try_into().map_err(|_| Error::Value("a number does not fit in 32 bits".into()))
    }
}

impl<T: Decode> Decode for Option<T> {
    fn decode(value: Value) -> Result<Self, Error> {
        T::decode(value).map(Some)
    }
}

impl<T: Decode> Decode for Box<T> {
    fn decode(value: Value) -> Result<Self, Error> {
        T::decode(value).map(Self::new)
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(value: Value) -> Result<Self, Error> {
        Ok(vec![T::decode(value)?])
    }

    fn merge(&mut self, value: Value) -> Result<(), Error> {
        self.push(T::decode(value)?);
        Ok(())
    }
}

#[derive(Default)]
struct MapEntry {
    key: String,
    value: String,
}

tags!(MapEntry { key: 1, value: 2 });

impl Decode for BTreeMap<String, String> {
    fn decode(value: Value) -> Result<Self, Error> {
        let mut map = Self::new();
        Decode::merge(&mut map, value)?;
        Ok(map)
    }

    fn merge(&mut self, value: Value) -> Result<(), Error> {
        let MapEntry { key, value } = MapEntry::decode(value)?;
        self.insert(key, value);
        Ok(())
    }
}

#[derive(Default)]
struct Time {
    seconds: i64,
    nanos: i32,
}

tags!(Time { seconds: 1, nanos: 2 });

/// An empty message is the unset time, which JSON shows as null.
impl Decode for Option<Timestamp> {
    fn decode(value: Value) -> Result<Self, Error> {
        if value.bytes()?.is_empty() {
            return Ok(None);
        }
        let Time { seconds, nanos } = Time::decode(value)?;
        Ok(Some(time::from_seconds(seconds, nanos)))
    }
}

impl Decode for Option<meta::Time> {
    fn decode(value: Value) -> Result<Self, Error> {
        Ok(Option::<Timestamp>::decode(value)?.map(meta::Time))
    }
}

impl Decode for Option<meta::MicroTime> {
    fn decode(value: Value) -> Result<Self, Error> {
        Ok(Option::<Timestamp>::decode(value)?.map(meta::MicroTime))
    }
}

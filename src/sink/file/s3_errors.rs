//! Sorts S3's errors by their code. A reply's body is never shown, since it may echo credentials.

use std::error::Error as StdError;

use object_store::RetryError;
use object_store::client::{HttpError, HttpErrorKind};

use crate::model::{Error, causes, printable};
use crate::sink::aws::is_name;

type Failure = dyn StdError + 'static;

const REGION: &str = "give the bucket's `region` in the secret, or in AWS_REGION";
const ACCESS: &str = "the credentials must be allowed to list, get and put objects under `path`";

pub fn failed(path: &str, failure: &Failure) -> Error {
    let http = find::<HttpError>(failure).map(HttpError::kind);
    let reply = find::<RetryError>(failure).filter(|_| http.is_none());
    let error = match reply.map(RetryError::status) {
        Some(Some(status)) => refusal(status.as_u16(), failure),
        // The client keeps nothing of a redirect without an address, which is S3's PermanentRedirect.
        Some(None) => Error::definite("the bucket is in another region").remedy(REGION),
        None if http == Some(HttpErrorKind::InvalidRequest) => Error::definite(causes(failure)),
        None => Error::transient(causes(failure)),
    };
    error.at(printable(path))
}

fn refusal(status: u16, failure: &Failure) -> Error {
    let code = field(failure, "Code").unwrap_or_default();
    let mut message = format!("the store answered {status} {code}")
        .trim_end()
        .to_owned();
    if let Some(region) = field(failure, "Region") {
        message += &format!(": the bucket's region is {region}");
    }
    let stop = |remedy| Error::definite(&message).remedy(remedy);
    let retry = |remedy| Error::transient(&message).remedy(remedy);
    match (status, code) {
        // A role's credentials are renewed when the sink connects again.
        (_, "ExpiredToken" | "TokenRefreshRequired") => retry("renew the credentials"),
        (_, "RequestTimeTooSkewed") => retry("set this machine's clock"),
        (_, "NoSuchBucket" | "InvalidBucketName" | "NoSuchAccessPoint" | "InvalidAccessPoint") => {
            stop("create the bucket, or correct `path`")
        }
        (300..400, _)
        | (
            _,
            "AuthorizationHeaderMalformed"
            | "IllegalLocationConstraintException"
            | "IncorrectEndpoint"
            | "InvalidRegion"
            | "InvalidRegionName",
        ) => stop(REGION),
        (_, "KeyTooLongError" | "InvalidURI") => {
            stop("shorten `path`, or use fewer `partition_columns`")
        }
        (413, _) | (_, "EntityTooLarge") => stop("lower `batch_size`"),
        (_, "InvalidObjectState") => stop("keep `_graphtap/` out of the bucket's archive rules"),
        (400, _) if code.starts_with("KMS.") => stop("check the bucket's encryption key"),
        (401 | 403, _) | (_, "InvalidToken" | "InvalidSecurity" | "UnauthorizedAccessError") => {
            stop(ACCESS)
        }
        (405 | 411 | 501, _)
        | (_, "InvalidRequest" | "InvalidArgument" | "UnsupportedSignature") => stop(
            "check the `endpoint`, and whether the bucket demands a header for encryption or Object Lock",
        ),
        _ => Error::transient(&message),
    }
}

/// An element of the reply's XML, if it holds a plain name.
pub fn field<'a>(failure: &'a Failure, name: &str) -> Option<&'a str> {
    let body = find::<RetryError>(failure)?.body()?;
    let (_, rest) = body.split_once(&format!("<{name}>"))?;
    rest.split('<').next().filter(|text| is_name(text))
}

fn find<T: StdError + 'static>(failure: &Failure) -> Option<&T> {
    std::iter::successors(Some(failure), |&failure| failure.source())
        .find_map(|failure| failure.downcast_ref())
}

//! What `gpu-dev disk list-content` shows, and where in S3 it is kept.

use gpuslice_core::disk::Snapshot;

use crate::settings::Settings;
use crate::wire::escaped;
use crate::wire::identity::senders_named;

/// S3's limit.
const MAX_KEY_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileList {
    pub used_kib: Option<u64>,
    /// Safe to show in the client.
    pub text: String,
}

impl FileList {
    pub fn unavailable() -> Self {
        Self { used_kib: None, text: "The disk was saved, but its files were not listed.".into() }
    }

    pub(super) fn parse(printed: &str) -> Self {
        let mut lines = printed.lines().peekable();
        let used_kib = lines.peek().and_then(|first| first.parse().ok());
        let names: Vec<_> = lines.skip(used_kib.iter().len()).map(escaped).collect();
        let heading = "/home/dev, three levels deep, without hidden files; at most 1000 names:";
        Self { used_kib, text: format!("{heading}\n{}", names.join("\n")) }
    }
}

/// Where a new snapshot's listing will be, if listings are kept. IAM has no variable for a session's
/// name alone, so the key names each `aws:userid` of the owner, and users may read the keys that
/// have theirs.
pub(super) fn listing_url(settings: &Settings, user: &str, snapshot: &str) -> Option<String> {
    let bucket = settings.disk_contents_bucket.as_ref()?;
    let (mut folder, file) = (String::from("readers/"), file_name(snapshot));
    for reader in senders_named(settings, user) {
        if folder.len() + reader.len() + file.len() < MAX_KEY_BYTES {
            folder += &format!("{reader}/");
        }
    }
    Some(format!("s3://{bucket}/{folder}{file}"))
}

/// The bucket and key of a snapshot's listing, if that is ours to write: an adopted one is not.
pub fn listing_location<'a>(
    settings: &Settings,
    snapshot: &'a Snapshot,
) -> Option<(&'a str, &'a str)> {
    let (bucket, key) = snapshot.listing.as_ref()?.strip_prefix("s3://")?.split_once('/')?;
    let is_ours = settings.disk_contents_bucket.as_deref() == Some(bucket)
        && key.ends_with(&file_name(&snapshot.name));
    is_ours.then_some((bucket, key))
}

fn file_name(snapshot: &str) -> String {
    format!("{snapshot}.txt")
}

/// The name of the pod that lists the files of this volume.
pub(super) fn lister_name(claim: &str) -> String {
    format!("list-{claim}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings() -> Settings {
        Settings {
            disk_contents_bucket: Some("ours".into()),
            user_roles: vec!["AROAUSERS".into()],
            iam_users: [("AIDAADA".into(), "ada".into()), ("AIDABO".into(), "bo".into())].into(),
            delegates: vec!["AROABOTS".into(), "AROAJOBS:ci".into()],
            ..Settings::default()
        }
    }

    #[test]
    fn a_key_names_its_owners_identities_and_no_others() {
        assert_eq!(
            listing_url(&settings(), "ada", "s1").unwrap(),
            "s3://ours/readers/AIDAADA/AROAUSERS:ada/AROABOTS:ada/s1.txt"
        );
    }

    #[test]
    fn a_key_fits_s3_however_many_roles_there_are() {
        let user_roles = (0..50).map(|number| format!("AROA{number:017}")).collect();

        let url = listing_url(&Settings { user_roles, ..settings() }, &"a".repeat(64), "s1");

        let key = url.as_ref().unwrap().strip_prefix("s3://ours/").unwrap();
        assert_eq!((key.matches(':').count(), key.len() <= MAX_KEY_BYTES), (11, true));
    }

    #[test]
    fn only_our_own_listings_are_written_wherever_they_were_put() {
        for (url, key) in [
            ("s3://ours/readers/AROAGONE:ada/s1.txt", Some("readers/AROAGONE:ada/s1.txt")),
            ("s3://ours/s1.txt", Some("s1.txt")),
            ("s3://ours/ada/snap-0a1-contents.txt", None),
            ("s3://theirs/s1.txt", None),
        ] {
            let snapshot =
                Snapshot { name: "s1".into(), listing: Some(url.into()), used_kib: None };
            assert_eq!(listing_location(&settings(), &snapshot), key.map(|key| ("ours", key)));
        }
    }

    #[test]
    fn file_names_stay_text() {
        let listing = FileList::parse("2048\n[/red]\n42\n\u{1b}[2J\n");

        assert_eq!(listing.used_kib, Some(2048));
        assert_eq!(Vec::from_iter(listing.text.lines().skip(1)), [r"\[/red]", "42", r" \[2J"]);
    }
}

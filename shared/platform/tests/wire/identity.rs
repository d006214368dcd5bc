use gpuslice_platform::settings::Settings;
use gpuslice_platform::wire::identity::{UntrustedSender, check};

fn trusting() -> Settings {
    Settings {
        user_roles: vec!["AROAUSERS".into()],
        iam_users: [("AIDABO".into(), "bo".into())].into(),
        delegates: vec!["AROAADMINS".into(), "AROABOTS:ci".into()],
        ..Settings::default()
    }
}

#[test]
fn a_sender_acts_as_itself_and_a_delegate_as_anyone() {
    for (sender, user) in [
        ("AROAUSERS:ada@example.com", "ada@example.com"),
        ("AIDABO", "bo"),
        ("AROAADMINS:root", "ada"),
        ("AROABOTS:ci", "ada"),
    ] {
        assert_eq!(check(&trusting(), sender, user), Ok(()), "{sender}");
    }
}

#[test]
fn nobody_else_acts_as_ada() {
    for sender in [
        "AROAUSERS:mallory",
        "AROAUSERS:Ada",
        "AROAUSERS",
        "AROAOTHER:ada",
        "AIDABO",
        "AIDABO:ada",
        "AROABOTS:ada",
        "ada",
        "",
    ] {
        assert!(check(&trusting(), sender, "ada").is_err(), "{sender}");
    }
}

#[test]
fn with_nothing_configured_everyone_is_refused() {
    assert_eq!(
        check(&Settings::default(), "AROAUSERS:ada", "ada"),
        Err(UntrustedSender::NobodyTrusted)
    );
}

import ssl

from tillerman_core.trust import client_context


def test_every_python_verifies_alike():
    context = client_context(None)
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)
    assert not context.verify_flags & ssl.VERIFY_X509_STRICT

package hdfs

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jcmturner/gokrb5/v8/iana/etypeID"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/ckpt/ckpt/fs"
)

// folderOf makes a folder of files, in which $DIR stands for the folder.
func folderOf(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, text := range files {
		require.NoError(t, fs.WriteFile(t.Context(), fs.Local(dir), name, []byte(strings.ReplaceAll(text, "$DIR", dir))))
	}
	return dir
}

func TestHadoopXMLAsPeopleWriteIt(t *testing.T) {
	const (
		right = `<property><name>fs.defaultFS</name><value>hdfs://nn:1</value></property>`
		wrong = `<property><name>fs.defaultFS</name><value>hdfs://other:1</value></property>`
	)
	conf := func(body string) string {
		return `<configuration xmlns:xi="http://www.w3.org/2001/XInclude">` + body + `</configuration>`
	}
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(`<?xml version="1.0" encoding="UTF-16"?>` + conf(right))
	require.NoError(t, err)
	t.Setenv("EMPTY", "")
	for name, files := range map[string]map[string]string{
		"Latin-1":    {"core-site.xml": "<?xml version='1.0' encoding='ISO-8859-1'?><!-- caf\xe9 -->" + conf(right)},
		"UTF-16":     {"core-site.xml": wide},
		"attributes": {"core-site.xml": conf(`<property name="fs.defaultFS" value="hdfs://nn:1"/>`)},
		"include":    {"core-site.xml": conf(wrong + `<xi:include href="d/a.xml"/>`), "d/a.xml": conf(`<xi:include href="b.xml"/>`), "d/b.xml": wrong + right},
		"file URI":   {"core-site.xml": conf(`<xi:include href="file://$DIR/a.xml"/>`), "a.xml": conf(right)},
		"fallback":   {"core-site.xml": conf(`<xi:include href="none.xml"><xi:fallback>` + right + `</xi:fallback></xi:include>`)},
		"final":      {"core-site.xml": conf(strings.Replace(right, "<name>", "<final>true</final><name>", 1)), "hdfs-site.xml": conf(wrong)},
		"no value":   {"core-site.xml": conf(right + `<property><name>fs.defaultFS</name></property>`), "hdfs-site.xml": conf("")},
		"defaults":   {"core-site.xml": conf(strings.Replace(right, "nn:1", "${env.EMPTY:-nn}${env.EMPTY-x}:${env.CKPT_UNSET-1}", 1))},
	} {
		s, err := loadSettings("", Options{ConfDir: folderOf(t, files)})
		require.NoError(t, err, name)
		require.Equal(t, []string{"nn:1"}, s.client.Addresses, name)
	}
	for text, want := range map[string]string{
		conf(`<xi:include href="none.xml"/>`):          "none.xml, which is missing",
		conf(`<xi:include href="core-site.xml"/>`):     "cycle",
		conf(`<xi:include href="http://host/a.xml"/>`): "only local files",
		"<configuration>\n" + right:                    "core-site.xml: XML syntax error on line 2",
		"":                                             "core-site.xml has no <configuration>",
	} {
		_, err := loadSettings("nn", Options{ConfDir: folderOf(t, map[string]string{"core-site.xml": text})})
		require.ErrorContains(t, err, want)
		require.NotErrorIs(t, err, fs.ErrNotExist)
	}
}

// stockKrb5Conf returns a configuration in the manner of RHEL 9, to which a site has
// added its own file.
func stockKrb5Conf(t *testing.T, sitePath string) string {
	site, err := os.ReadFile(sitePath)
	require.NoError(t, err)
	return filepath.Join(folderOf(t, map[string]string{
		"krb5.conf": `# Read first:
includedir $DIR/krb5.conf.d/

[logging]
    default = FILE:/var/log/krb5libs.log

[libdefaults]
    dns_lookup_realm = false
    ticket_lifetime = 24h
    forwardable = on
    pkinit_anchors = FILE:/etc/pki/tls/certs/ca-bundle.crt
    dns_canonicalize_hostname = fallback
    qualify_shortname = ""
    default_realm = EXAMPLE.COM
    default_ccache_name = KEYRING:persistent:%{uid}
    EXAMPLE.COM = {
        pkinit_identities = FILE:/x
    }

[realms]
# EXAMPLE.COM = {
#     kdc = kerberos.example.com
# }

[domain_realm]
`,
		"krb5.conf.d/crypto-policies": "[libdefaults]\npermitted_enctypes = aes256-cts-hmac-sha1-96,aes128-cts-hmac-sha1-96 camellia256-cts-cmac\n",
		"krb5.conf.d/a.conf.rpmnew":   "[libdefaults]\ndefault_realm = IGNORED\n",
		"krb5.conf.d/site.conf":       string(site),
	}), "krb5.conf")
}

func TestKrb5ConfAsDistributionsWriteIt(t *testing.T) {
	site := folderOf(t, map[string]string{
		"site": "\ufeff[libdefaults]\r\ndefault_realm = SITE\r\n[realms]\r\nSITE =\r\n{\r\n kdc = a.invalid\r\n auth_to_local_names = {\r\n  kdc = x\r\n }\r\n kdc = b.invalid:750\r\n}*\r\n",
	})
	profile, err := loadProfile("/no/such:" + stockKrb5Conf(t, filepath.Join(site, "site")))
	require.NoError(t, err)
	conf, err := profile.config()
	require.NoError(t, err)
	require.Equal(t, "SITE", conf.LibDefaults.DefaultRealm)
	require.Equal(t, []string{"a.invalid:88", "b.invalid:750"}, conf.Realms[0].KDC)
	require.True(t, conf.LibDefaults.Forwardable && conf.LibDefaults.DNSLookupKDC)
	require.Equal(t, []int32{etypeID.AES256_CTS_HMAC_SHA1_96, etypeID.AES128_CTS_HMAC_SHA1_96}, conf.LibDefaults.DefaultTktEnctypeIDs)
	require.Len(t, enctypes("DEFAULT -rc4, -des3"), 4)

	profile.defaults["default_ccache_name"] = "FILE:/run/tickets_%{uid}"
	require.Equal(t, fmt.Sprint("FILE:/run/tickets_", os.Getuid()), profile.ticketCache())

	for text, want := range map[string]string{
		"include $DIR/krb5.conf\n":           "cycle",
		"includedir $DIR/none\n":             "none: no such file",
		"[libdefaults]\n\ndefault_realm X\n": "krb5.conf:3",
		"[libdefaults]\rdefault_realm = X\r": "must end in LF",
	} {
		_, err := loadProfile(filepath.Join(folderOf(t, map[string]string{"krb5.conf": text}), "krb5.conf"))
		require.ErrorContains(t, err, want)
		require.NotErrorIs(t, err, fs.ErrNotExist)
	}
}

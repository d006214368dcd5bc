# shellcheck shell=busybox
# Prints the KiB in use, then the names in /disk, level by level so that a cut keeps the top.
# Hidden files are left out: caches would fill the list.
cd /disk || exit
df -Pk . | awk 'NR == 2 { print $3 }'
for depth in 1 2 3; do
    find . -maxdepth "$depth" \( -name '.?*' -o -name lost+found \) -prune -o -print 2>/dev/null |
        awk -F / -v depth="$depth" 'NF == depth + 1'
done | head -n 1000 | cut -c 3-300 | sort

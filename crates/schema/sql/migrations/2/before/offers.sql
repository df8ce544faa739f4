{define offers}
{define settlements}
{define asks}
